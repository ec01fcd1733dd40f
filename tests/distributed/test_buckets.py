from tests.support.processes import run_ranks


def test_three_ranks_resume_bit_for_bit(tmp_path):
    run_ranks("three_ranks.py", tmp_path, ranks=3)
