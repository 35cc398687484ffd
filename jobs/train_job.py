"""`sparkml train`: spark-submit [its options] jobs/train_job.py CONFIG [section.key=value ...]"""

import sys

from sparkml.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
