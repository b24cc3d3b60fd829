name: gittins
