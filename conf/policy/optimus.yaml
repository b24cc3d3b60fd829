name: optimus
