// KafkaJS, as the program that client.py describes: node client.js produce|consume OPTIONS_AS_JSON
const fs = require("fs");
const readline = require("readline");
const { Kafka, CompressionTypes, logLevel } = require("kafkajs");

const options = JSON.parse(process.argv[3]);
const raw = (text) => (text === null ? null : Buffer.from(text, "latin1"));
const text = (bytes) => (bytes === null ? null : bytes.toString("latin1"));

const kafka = new Kafka({
  brokers: options.servers.split(","),
  // Its five retries are over in a few seconds, which a restart or a failover may outlast.
  ...(options.enable_idempotence && { retry: { retries: 10 } }),
  logLevel: logLevel.ERROR,
  logCreator: () => ({ log }) => console.error(JSON.stringify(log)),
  ssl: options.ssl_ca_location && { ca: [fs.readFileSync(options.ssl_ca_location)] },
  sasl: options.sasl_mechanism && {
    mechanism: options.sasl_mechanism,
    username: options.sasl_username,
    password: options.sasl_password,
  },
});

async function produce() {
  const producer = kafka.producer({ idempotent: options.enable_idempotence });
  await producer.connect();
  for await (const line of readline.createInterface({ input: process.stdin })) {
    const [partition, key, value, pairs, timestamp] = JSON.parse(line);
    const headers = Object.fromEntries(pairs.map(([name, data]) => [name, raw(data)]));
    await producer.send({
      topic: options.topic,
      acks: options.acks,
      compression: options.compression_type && CompressionTypes.GZIP,
      messages: [{ partition, key: raw(key), value: raw(value), headers, timestamp }],
    });
  }
  await producer.disconnect();
}

async function consume() {
  const consumer = kafka.consumer({ groupId: options.group_id });
  process.on("SIGTERM", () => consumer.disconnect().then(() => process.exit(0)));
  await consumer.connect();
  await consumer.subscribe({ topic: options.topic, fromBeginning: true });
  await consumer.run({
    eachMessage: async ({ partition, message: m }) => {
      const headers = Object.entries(m.headers).map(([name, data]) => [name, text(data)]);
      const row = [partition, +m.offset, text(m.key), text(m.value), headers, +m.timestamp];
      console.log(JSON.stringify(row));
    },
  });
}

({ produce, consume })[process.argv[2]]().catch((error) => {
  console.error(error);
  process.exit(1);
});
