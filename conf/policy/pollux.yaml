name: pollux
