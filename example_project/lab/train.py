"""Run: python -m lab.train DEPTH"""

import sys

from lab.model import Config, accuracy

if __name__ == "__main__":
    print(f"Accuracy {accuracy(Config(int(sys.argv[1]))):.1f} on Python {sys.version_info[0]}.{sys.version_info[1]}")
