//! Element types at run time.

use std::fmt;
use std::str::FromStr;

use dlbridge_abi::dlpack::{DLDataType, type_code as code};

use crate::error::memory::brief;
use crate::{Element, Error, Result};

/// The type of a tensor's elements: any DLPack code, width and number of lanes.
///
/// It prints and parses as NumPy's name, such as `float32`. Lanes add a suffix, as in
/// `float4_e2m1fnx2`, and a code without a name reads `code200_8`.
///
/// ```
/// use dlbridge::DataType;
///
/// let dtype: DataType = "float32".parse()?;
/// assert_eq!(dtype, DataType::of::<f32>());
/// assert_eq!(dtype.bits(), 32);
/// # dlbridge::Result::<()>::Ok(())
/// ```
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct DataType(DLDataType);

/// Families whose name ends in the width.
const FAMILIES: [(u8, &str); 8] = [
    (code::INT, "int"),
    (code::UINT, "uint"),
    (code::FLOAT, "float"),
    (code::OPAQUE_HANDLE, "handle"),
    (code::BFLOAT, "bfloat"),
    (code::COMPLEX, "complex"),
    (code::BOOL, "bool"),
    (code::BCOMPLEX, "bcomplex"),
];

const FIXED: [(u8, u8, &str); 12] = [
    (code::BOOL, 8, "bool"),
    (code::FLOAT8_E3M4, 8, "float8_e3m4"),
    (code::FLOAT8_E4M3, 8, "float8_e4m3"),
    (code::FLOAT8_E4M3B11FNUZ, 8, "float8_e4m3b11fnuz"),
    (code::FLOAT8_E4M3FN, 8, "float8_e4m3fn"),
    (code::FLOAT8_E4M3FNUZ, 8, "float8_e4m3fnuz"),
    (code::FLOAT8_E5M2, 8, "float8_e5m2"),
    (code::FLOAT8_E5M2FNUZ, 8, "float8_e5m2fnuz"),
    (code::FLOAT8_E8M0FNU, 8, "float8_e8m0fnu"),
    (code::FLOAT6_E2M3FN, 6, "float6_e2m3fn"),
    (code::FLOAT6_E3M2FN, 6, "float6_e3m2fn"),
    (code::FLOAT4_E2M1FN, 4, "float4_e2m1fn"),
];

impl DataType {
    /// The type with this DLPack code, bits per lane and number of lanes.
    #[inline]
    pub const fn new(code: u8, bits: u8, lanes: u16) -> Self {
        Self(DLDataType { code, bits, lanes })
    }

    /// The type of `T`.
    #[inline]
    pub const fn of<T: Element>() -> Self {
        T::DTYPE
    }

    /// The DLPack type code.
    #[inline]
    pub const fn code(self) -> u8 {
        self.0.code
    }

    /// The width of one lane.
    #[inline]
    pub const fn bits(self) -> u8 {
        self.0.bits
    }

    /// Lanes per element; 1 for scalars.
    #[inline]
    pub const fn lanes(self) -> u16 {
        self.0.lanes
    }

    /// The width of a whole element in bits.
    #[inline]
    pub(crate) const fn width(self) -> u32 {
        self.0.bits as u32 * self.0.lanes as u32
    }
}

impl From<DLDataType> for DataType {
    #[inline]
    fn from(dtype: DLDataType) -> Self {
        Self(dtype)
    }
}

impl From<DataType> for DLDataType {
    #[inline]
    fn from(dtype: DataType) -> Self {
        dtype.0
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let DLDataType { code, bits, lanes } = self.0;
        if let Some((.., name)) = FIXED.iter().find(|fixed| (fixed.0, fixed.1) == (code, bits)) {
            f.write_str(name)?;
        } else if let Some((_, family)) = FAMILIES.iter().find(|family| family.0 == code) {
            write!(f, "{family}{bits}")?;
        } else {
            write!(f, "code{code}_{bits}")?;
        }
        if lanes == 1 { Ok(()) } else { write!(f, "x{lanes}") }
    }
}

impl fmt::Debug for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Parses a number that consists of digits only. The standard parsers would also accept a sign.
pub(in crate::tensor) fn digits<T: FromStr>(text: &str) -> Option<T> {
    text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse().ok())?
}

fn parse_scalar(name: &str) -> Option<(u8, u8)> {
    let fixed = FIXED.iter().find(|fixed| fixed.2 == name).map(|&(code, bits, _)| (code, bits));
    let in_family =
        |&(code, family): &(u8, &str)| Some((code, digits(name.strip_prefix(family)?)?));
    fixed.or_else(|| FAMILIES.iter().find_map(in_family)).or_else(|| {
        let (code, bits) = name.strip_prefix("code")?.split_once('_')?;
        digits(code).zip(digits(bits))
    })
}

impl FromStr for DataType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let vector = || {
            let (scalar, lanes) = name.rsplit_once('x')?;
            // torch writes `float4_e2m1fn_x2`.
            parse_scalar(scalar.strip_suffix('_').unwrap_or(scalar)).zip(digits(lanes))
        };
        let parsed = parse_scalar(name).map(|scalar| (scalar, 1)).or_else(vector);
        parsed
            .map(|((code, bits), lanes)| Self::new(code, bits, lanes))
            .filter(|dtype| dtype.width() > 0)
            .ok_or_else(|| {
                Error::value_error(format!("'{}' is not the name of a dtype", brief(name)))
            })
    }
}
