"""`sparkml predict`: spark-submit [its options] jobs/predict_job.py CONFIG [section.key=value ...]"""

import sys

from sparkml.cli import main

if __name__ == "__main__":
    main(["predict", *sys.argv[1:]])
