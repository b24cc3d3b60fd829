name: wcs_submit
