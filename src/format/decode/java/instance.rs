//! The serialized data of one Java object.

use bumpalo::collections::Vec as BumpVec;

use crate::format::decode::graph::Items;

/// What one class in an object's hierarchy has written.
pub struct ClassData<'a> {
    pub class_name: &'a [u8],
    /// Alternating names and values of the class's fields.
    pub fields: Items<'a>,
    /// The primitive values that `writeObject` or `writeExternal` has written, concatenated.
    pub block: BumpVec<'a, u8>,
    /// The objects that such a method has written.
    pub objects: Items<'a>,
}
