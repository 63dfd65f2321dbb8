"""The names that a kernel's source may use. None of them leads to a module, a file or the compiler's own objects."""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


DTYPES = _words(
    "int1 int8 int16 int32 int64 uint8 uint16 uint32 uint64 float8e4nv float8e4b8 float8e4b15 float8e5 float8e5b16 "
    "float16 bfloat16 float32 float64"
)
MATH = _words("abs ceil cos div_rn erf exp exp2 fdiv floor fma log log2 rsqrt sin sqrt sqrt_rn umulhi")
_ATOMICS = _words("atomic_add atomic_and atomic_cas atomic_max atomic_min atomic_or atomic_xchg atomic_xor")
# Both `tl.name(x)` and `x.name()`.
_ON_TILES = _ATOMICS | _words(
    "advance argmax argmin associative_scan broadcast_to cast cdiv cumprod cumsum expand_dims flip gather histogram "
    "load max min permute ravel reduce reduce_or reshape sigmoid softmax sort split store sum trans view xor_sum"
)
_LANGUAGE = _words(
    "add arange assume bitonic_merge broadcast cat clamp constexpr debug_barrier device_assert dot dot_scaled full "
    "inline_asm_elementwise interleave join load_tensor_descriptor make_block_ptr make_tensor_descriptor "
    "map_elementwise max_constancy max_contiguous maximum minimum mul multiple_of num_programs pointer_type program_id "
    "range static_assert static_range store_tensor_descriptor sub swizzle2d topk where zeros zeros_like"
)

# What may follow a dot after a tile, a pointer, a descriptor or a dtype.
ATTRIBUTES = (
    MATH
    | _ON_TILES
    | _words("T block_shape dtype element_ty item logical_and logical_or numel scalar scatter shape to type value")
    | _words("is_bf16 is_floating is_fp16 is_fp32 is_fp64 is_fp8 is_int primitive_bitwidth")
    | _words("get_int_max_value get_int_min_value is_bool is_int1 is_int8 is_int16 is_int32 is_int64 is_int_signed")
    | _words("is_int_unsigned is_uint8 is_uint16 is_uint32 is_uint64 itemsize")
)

LIBDEVICES = ("triton.language.extra.libdevice", "triton.language.extra.cuda.libdevice")
MODULES = frozenset({"triton", "triton.language", "triton.language.math", *LIBDEVICES})
MEMBERS = frozenset(
    {f"triton.language.{name}" for name in DTYPES | MATH | _ON_TILES | _LANGUAGE}
    | {f"triton.language.math.{name}" for name in MATH}
    | {"triton.language.PropagateNan.ALL", "triton.language.PropagateNan.NONE", "triton.cdiv", "triton.next_power_of_2"}
)

BUILTINS = _words("float int len max min range")
# Triton's compiler falls back on these wherever a variable of that name has no value yet.
COMPILER_BUILTINS = _words("getattr hasattr isinstance list print")

# PTX instructions that read and write registers only.
INSTRUCTIONS = _words(
    "abs add and bfe bfi bfind brev clz cnot copysign cos cvt div dp2a dp4a ex2 fma lg2 lop3 mad max min mov mul neg "
    "not or popc prmt rcp redux rem rsqrt selp set setp shf shfl shl shr sin slct sqrt sub tanh vote xor"
)
