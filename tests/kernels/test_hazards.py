"""The check that compile_all.py runs on machine code."""

from tests.kernels.hazards import hazards

LOOP = """
.L_top:
  /*0010*/ LOP3.LUT R{operand}, R4, 0xf000f, R16, 0xea, !PT ;
  /*0020*/ HGMMA.SP.64x16x32.F32.BF16 R24, R40, gdesc[UR16], R24, R48, 0x0, gsb0 ;
  /*0030*/ WARPGROUP.DEPBAR.LE gsb0, 0x1 ;
  /*0040*/ @P1 BRA `(.L_top) ;
  /*0050*/ F2FP.BF16.F32.PACK_AB R0, R{early}, R5 ;
  /*0060*/ WARPGROUP.DEPBAR.LE gsb0, 0x0 ;
  /*0070*/ F2FP.BF16.F32.PACK_AB R1, R25, R24 ;
  /*0080*/ EXIT ;
"""


def test_registers_that_no_mma_uses_are_free():
    assert hazards(LOOP.format(operand=44, early=32)) == []


def test_reading_a_sum_before_the_wait_is_found():
    assert hazards(LOOP.format(operand=44, early=31)) == ["F2FP.BF16.F32.PACK_AB R0, R31, R5"]


def test_overwriting_an_operand_in_the_next_turn_of_a_loop_is_found():
    for register in (43, 48):
        (found,) = hazards(LOOP.format(operand=register, early=32))
        assert found.startswith(f"LOP3.LUT R{register},")
