import java.util.List;
import java.util.Map;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Restricts the settings of topics whose names contain "managed", as a managed service does. */
public class TopicPolicy implements CreateTopicPolicy {
    @Override
    public void validate(RequestMetadata request) {
        if (!request.topic().contains("managed")) {
            return;
        }
        for (String name : List.of("segment.bytes", "unclean.leader.election.enable")) {
            if (request.configs().containsKey(name)) {
                throw new PolicyViolationException(name + " is not editable");
            }
        }
        if (!request.configs().containsKey("compression.type")) {
            throw new PolicyViolationException("every topic must set compression.type");
        }
    }

    @Override
    public void configure(Map<String, ?> configs) {}

    @Override
    public void close() {}
}
