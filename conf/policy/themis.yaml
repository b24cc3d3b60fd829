name: themis
