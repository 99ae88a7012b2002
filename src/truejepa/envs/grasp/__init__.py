"""A two-finger gripper with a camera and GelSight-type pads. Lengths are in widths of the camera's view."""
