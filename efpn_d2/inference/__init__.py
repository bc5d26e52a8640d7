"""From images to detections, and detections to files."""
