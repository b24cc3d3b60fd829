name: dars
