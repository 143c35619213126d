import java.util.Collection;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Optional;
import java.util.Set;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutionException;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.AlterConfigOp;
import org.apache.kafka.clients.admin.ConfigEntry;
import org.apache.kafka.clients.admin.NewPartitions;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.clients.admin.RecordsToDelete;
import org.apache.kafka.clients.admin.TopicDescription;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.GroupType;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.errors.GroupNotEmptyException;
import org.apache.kafka.common.errors.TopicExistsException;
import org.apache.kafka.common.serialization.StringSerializer;

/**
 * Makes a topic and a group named "before", and then the topic "checked". After a line on standard
 * input, the same client checks them again, makes "after", and deletes "before". The arguments are
 * the servers, and a running pipeline's group and transactional id.
 */
public class Administer {
    static final long PATIENCE_NANOS = 60_000_000_000L;
    static Admin admin;
    static String servers, pipeline, transactionalId;

    public static void main(String[] arguments) throws Exception {
        servers = arguments[0];
        pipeline = arguments[1];
        transactionalId = arguments[2];
        try (var client = Admin.create(Map.of("bootstrap.servers", servers))) {
            admin = client;
            make("before");
            check("before");
            create("checked");
            System.in.read();
            check("before");
            make("after");
            check("after");
            admin.deleteConsumerGroups(List.of("before")).all().get();
            admin.deleteTopics(List.of("before")).all().get();
        }
    }

    static void create(String name) throws Exception {
        var topic = new NewTopic(name, Optional.of(2), Optional.empty());
        admin.createTopics(List.of(topic.configs(Map.of("retention.ms", "5000000")))).all().get();
    }

    static void make(String name) throws Exception {
        create(name);
        refused(TopicExistsException.class, () -> { create(name); return null; });
        admin.createPartitions(Map.of(name, NewPartitions.increaseTo(3))).all().get();
        var change = new AlterConfigOp(new ConfigEntry("segment.bytes", "2000000"), AlterConfigOp.OpType.SET);
        admin.incrementalAlterConfigs(Map.of(configsOf(name), List.of(change))).all().get();
        expect(3, () -> describe(name).partitions().size());
        Map<String, Object> writing = Map.of("bootstrap.servers", servers);
        try (var producer = new KafkaProducer<>(writing, new StringSerializer(), new StringSerializer())) {
            for (var value : List.of("a", "b", "c")) {
                producer.send(new ProducerRecord<>(name, 0, null, value)).get();
            }
        }
        TopicPartition first = new TopicPartition(name, 0), second = new TopicPartition(name, 1);
        admin.deleteRecords(Map.of(first, RecordsToDelete.beforeOffset(1))).all().get();
        var offsets = Map.of(first, new OffsetAndMetadata(2, "note"), second, new OffsetAndMetadata(0));
        admin.alterConsumerGroupOffsets(name, offsets).all().get();
        admin.deleteConsumerGroupOffsets(name, Set.of(second)).all().get();
    }

    static void check(String name) throws Exception {
        var first = new TopicPartition(name, 0);
        expect(true, () -> {
            var nodes = admin.describeCluster().nodes().get();
            return describe(name).partitions().stream().allMatch(each -> nodes.contains(each.leader()));
        });
        expect(List.of("5000000", "2000000"), () -> {
            var configs = admin.describeConfigs(List.of(configsOf(name))).all().get().get(configsOf(name));
            return List.of(configs.get("retention.ms").value(), configs.get("segment.bytes").value());
        });
        expect(List.of(1L, 3L), () -> List.of(offset(first, OffsetSpec.earliest()), offset(first, OffsetSpec.latest())));
        expect(true, () -> {
            int leader = describe(name).partitions().get(0).leader().id();
            var folders = admin.describeLogDirs(List.of(leader)).allDescriptions().get().get(leader);
            return folders.values().iterator().next().replicaInfos().get(first).size() > 0;
        });
        expect(List.of(2), () -> admin.describeProducers(List.of(first)).partitionResult(first).get()
            .activeProducers().stream().map(each -> each.lastSequence()).toList());
        expect(Map.of(), () -> admin.listPartitionReassignments().reassignments().get());

        expect(Map.of(first, new OffsetAndMetadata(2, "note")),
            () -> admin.listConsumerGroupOffsets(name).partitionsToOffsetAndMetadata().get());
        expectAll(List.of(name, pipeline),
            () -> admin.listGroups().all().get().stream().map(each -> each.groupId()).toList());
        expect(List.of(GroupType.CONSUMER, false), () -> {
            var group = admin.describeConsumerGroups(List.of(pipeline)).all().get().get(pipeline);
            return List.of(group.type(), group.members().isEmpty());
        });
        refused(GroupNotEmptyException.class, () -> admin.deleteConsumerGroups(List.of(pipeline)).all().get());
        expectAll(List.of(transactionalId),
            () -> admin.listTransactions().all().get().stream().map(each -> each.transactionalId()).toList());
        expect(300_000L, () -> admin.describeTransactions(List.of(transactionalId))
            .description(transactionalId).get().transactionTimeoutMs());
    }

    static ConfigResource configsOf(String topic) {
        return new ConfigResource(ConfigResource.Type.TOPIC, topic);
    }

    static TopicDescription describe(String topic) throws Exception {
        return admin.describeTopics(List.of(topic)).allTopicNames().get().get(topic);
    }

    static long offset(TopicPartition partition, OffsetSpec which) throws Exception {
        return admin.listOffsets(Map.of(partition, which)).partitionResult(partition).get().offset();
    }

    /** A cluster's other nodes learn of a change a moment after it is acknowledged. */
    static void expect(Object wanted, Callable<Object> lookup) throws Exception {
        Object found = null;
        for (long began = System.nanoTime(); System.nanoTime() - began < PATIENCE_NANOS; Thread.sleep(100)) {
            try {
                if (Objects.equals(wanted, found = lookup.call())) {
                    return;
                }
            } catch (ExecutionException failure) {
                found = failure.getCause();
            }
        }
        throw new AssertionError("wanted " + wanted + ", but found " + found);
    }

    static void expectAll(List<String> wanted, Callable<Collection<String>> lookup) throws Exception {
        expect(wanted, () -> wanted.stream().filter(lookup.call()::contains).toList());
    }

    static void refused(Class<?> wanted, Callable<Object> change) throws Exception {
        try {
            change.call();
        } catch (ExecutionException failure) {
            if (wanted.isInstance(failure.getCause())) {
                return;
            }
            throw failure;
        }
        throw new AssertionError("wanted " + wanted.getSimpleName());
    }
}
