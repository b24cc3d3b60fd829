name: afs
