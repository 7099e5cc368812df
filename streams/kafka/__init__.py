"""Kafka clients, and every override of Faust and aiokafka internals."""
