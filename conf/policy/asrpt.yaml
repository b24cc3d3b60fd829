name: asrpt
