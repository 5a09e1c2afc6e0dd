"""What a federation's machines have on their disks, and what a device's owner demands there."""
