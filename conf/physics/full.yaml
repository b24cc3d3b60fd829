preset: full
