//! Vectors that are reused across rows, so that converting a row does not allocate.

/// A stack of empty vectors that retain their capacity. Each nesting level acquires its own vector.
pub struct VecPool<T>(Vec<Vec<T>>);

impl<T> Default for VecPool<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> VecPool<T> {
    #[inline]
    pub fn acquire_vec(&mut self) -> Vec<T> {
        self.0.pop().unwrap_or_default()
    }

    /// Returns `vector` to the pool. `U` must be `T` with a shorter lifetime: the standard library then collects in
    /// place, which preserves the allocation.
    #[inline]
    pub fn release_vec<U>(&mut self, mut vector: Vec<U>) {
        vector.clear();
        self.0.push(vector.into_iter().map(|_| unreachable!("the vector is empty")).collect());
    }
}
