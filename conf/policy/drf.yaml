name: drf
