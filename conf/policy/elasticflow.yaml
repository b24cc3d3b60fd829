name: elasticflow
