name: wcs_duration
