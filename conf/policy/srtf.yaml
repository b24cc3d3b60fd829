name: srtf
