//! Suggestions for misspelled names.

/// Returns the known name with the smallest case-insensitive edit distance from `name`, if that distance is small.
pub fn find_closest_name<'a>(name: &str, known_names: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let name = name.to_lowercase();
    let char_count = name.chars().count();
    let max_distance = (char_count / 3).clamp(1, 4);
    known_names
        .into_iter()
        // Comparing the lengths first avoids the quadratic edit distance for a very long name.
        .filter(|candidate| candidate.chars().count().abs_diff(char_count) <= max_distance)
        .map(|candidate| (strsim::osa_distance(&name, &candidate.to_lowercase()), candidate))
        .filter(|&(distance, _)| distance <= max_distance && distance < char_count)
        .min_by_key(|&(distance, _)| distance)
        .map(|(_, candidate)| candidate)
}

/// Returns the "did you mean" suffix of a message about the unknown `name`, or an empty string if no name is close.
pub fn format_suggestion<'a>(name: &str, known_names: impl IntoIterator<Item = &'a str>) -> String {
    find_closest_name(name, known_names).map(|closest| format!("; did you mean `{closest}`?")).unwrap_or_default()
}
