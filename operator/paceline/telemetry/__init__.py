"""From the records of single ranks to whole steps that the detector can compare."""
