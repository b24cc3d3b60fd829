preset: ideal
