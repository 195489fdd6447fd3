"""mmdet's assigners in bounded memory, without a loop or a device synchronization per box."""
