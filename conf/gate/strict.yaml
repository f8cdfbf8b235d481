name: strict
