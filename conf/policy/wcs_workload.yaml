name: wcs_workload
