"""placeholder"""

import threading

lock = threading.RLock()
