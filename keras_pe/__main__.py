import sys

from keras_pe.cli import main

sys.exit(main())
