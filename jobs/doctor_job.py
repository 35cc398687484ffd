"""`sparkml doctor`: spark-submit [its options] jobs/doctor_job.py CONFIG [section.key=value ...]"""

import sys

from sparkml.cli import main

if __name__ == "__main__":
    main(["doctor", *sys.argv[1:]])
