def unavailable(device):
    return "is not written yet"
