from gates.checkpoint.opening import locate as locate
