//! The options that permit a conversion which is otherwise ambiguous or lossy.

/// The unit of a number in a `date` or `timestamp` column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EpochUnit {
    Seconds,
    Millis,
    Micros,
    Nanos,
    /// .NET's unit: 100 nanoseconds since the start of the year 1.
    Ticks,
}

impl EpochUnit {
    pub const ALL: [Self; 5] = [Self::Seconds, Self::Millis, Self::Micros, Self::Nanos, Self::Ticks];

    /// Returns the value of `epoch_unit`. It is an input of the definition hash.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Seconds => "s",
            Self::Millis => "ms",
            Self::Micros => "us",
            Self::Nanos => "ns",
            Self::Ticks => "ticks",
        }
    }
}

/// How a number is rounded to the scale of an integer or decimal column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    HalfEven,
    /// A tie is rounded away from zero.
    HalfUp,
    /// Toward zero.
    Down,
}

impl Rounding {
    pub const ALL: [Self; 3] = [Self::HalfEven, Self::HalfUp, Self::Down];

    /// Returns the value of `rounding`. It is an input of the definition hash.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::HalfEven => "half_even",
            Self::HalfUp => "half_up",
            Self::Down => "down",
        }
    }
}

/// The conversion options of a table or of a column.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ConversionOptions {
    /// `None` infers the unit from the magnitude, where that is unambiguous.
    pub epoch_unit: Option<EpochUnit>,
    /// `None` rejects a number that needs rounding.
    pub rounding: Option<Rounding>,
}

impl ConversionOptions {
    /// Takes each option that is not set from `defaults`.
    pub fn with_defaults(self, defaults: Self) -> Self {
        Self { epoch_unit: self.epoch_unit.or(defaults.epoch_unit), rounding: self.rounding.or(defaults.rounding) }
    }
}
