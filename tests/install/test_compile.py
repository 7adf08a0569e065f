"""What a source package's compilers are given, and what the user is told beforehand."""

from envbuilder.inside.build.launcher import arguments
from envbuilder.inside.build.package import forecast, targets

JOB = {"name": "flash-attn", "gpus": ["9.0", "8.6", "8.0", "12.0"], "retarget": True, "jobs": 2}
JOB |= {"job_gib": 6, "file_seconds": 240, "memory": 13 << 30}


def test_nvcc_gets_one_thread_and_where_asked_the_locks_targets():
    settings = {"nvcc": True, "swaps": {}, "rpath": "-Wl,-rpath,/prefix", "sms": ["86"]}
    theirs = ["-gencode", "arch=compute_53,code=sm_53", "-gencode=arch=compute_90,code=sm_90"]
    words = ["-c", "a.cu", "--threads", "4", *theirs, "-O3"]
    assert arguments(settings, words) == ["-c", "a.cu", "-O3", "-gencode=arch=compute_86,code=sm_86"]
    assert arguments({**settings, "sms": []}, words) == ["-c", "a.cu", *theirs, "-O3"]
    assert arguments(settings, ["-DTORCH_EXTENSION_NAME=_ext", "-std=c++14"])[1] == "-std=c++17"
    assert targets(JOB) == ["8.0", "9.0", "12.0"]


def test_the_forecast_counts_only_what_is_left_and_warns_of_too_little_memory():
    sources = [f"{number}.cu" for number in range(72)]
    said = forecast(JOB, sources, 0, resumable=True)
    assert "72 files to compile for 8.0, 9.0, 12.0. That takes roughly 7.2 h and 12 GiB, 2 at a time" in said
    assert "one --gpu" in said
    said = forecast({**JOB, "gpus": ["8.0"], "jobs": 1, "memory": 4 << 30}, sources, 54, resumable=False)
    assert "54 of them done before. That takes roughly 72 min" in said
    assert "Only 4.0 GiB is free" in said
    assert "--gpu" not in said
