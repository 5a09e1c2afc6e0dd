"""`thinwire federate`: writes a federation's folders and keys, and changes its members."""
