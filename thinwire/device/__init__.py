"""`thinwire device`: a device's end of the link, and the process that trains there."""
