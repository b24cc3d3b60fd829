name: bin_pack
