name: easy
