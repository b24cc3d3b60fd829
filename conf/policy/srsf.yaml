name: srsf
