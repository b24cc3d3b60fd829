name: meta
