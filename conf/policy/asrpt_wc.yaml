name: asrpt_wc
