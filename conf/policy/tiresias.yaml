name: tiresias
