//! The error of a value conversion.

/// The reason why a text is not a valid value of a type, or why an output format cannot represent a value.
pub type ConversionError = &'static str;
