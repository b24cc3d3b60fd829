name: harmony
