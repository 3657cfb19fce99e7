//! The limits that all pipelines of a process share.

use std::sync::Arc;

use super::memory::MemoryBudget;
use super::rate_limiter::RateLimiter;
use crate::job::Job;
use crate::settings::Settings;

pub struct Resources {
    /// The number of encoder threads of each pipeline.
    pub parallelism: usize,
    pub rate_limiter: RateLimiter,
    pub memory: Arc<MemoryBudget>,
}

impl Resources {
    pub fn new(job: &Job, settings: &Settings) -> Arc<Self> {
        Arc::new(Self {
            parallelism: settings.parallelism,
            rate_limiter: RateLimiter::new(&job.env),
            memory: MemoryBudget::new(settings.memory_limit_bytes, job.pipelines.len()),
        })
    }
}
