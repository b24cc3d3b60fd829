name: gavel
