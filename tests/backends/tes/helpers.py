from gridjobs import JobSpec


def job(command=None, tes=None, **fields):
    return JobSpec(command=command, options={"tes": tes} if tes else None, **fields)


def document(*commands, **fields):
    return {"executors": [{"image": "debian:12", "command": ["sh", "-c", line]} for line in commands], **fields}
