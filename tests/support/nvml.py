"""A stand-in for NVIDIA's management library, on whose card other programs hold memory."""

import subprocess

FREE_MIB = "STAND_IN_FREE_MIB"  # the variable that gives its answer
SOURCE = f"""
#include <stdlib.h>
#include <string.h>
int nvmlInit_v2(void) {{ return !getenv("{FREE_MIB}"); }}
int nvmlDeviceGetHandleByPciBusId_v2(const char * id, void ** card) {{ return strcmp(id, "Emulated0"); }}
int nvmlDeviceGetMemoryInfo(void * card, unsigned long long * total_free_used) {{
    total_free_used[1] = atoll(getenv("{FREE_MIB}")) << 20;
    return 0;
}}
"""


def build(path, compiler="cc"):
    command = [compiler, "-shared", "-fPIC", "-x", "c", "-", "-o", path]
    subprocess.run(command, input=SOURCE, text=True, check=True)
    return path
