name: forecaster
